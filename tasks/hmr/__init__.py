"""Human meshes from photos, under occlusion."""
