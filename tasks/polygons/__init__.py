"""Building polygons from aerial images, by frame field learning (Girard et al., CVPR 2021)."""
