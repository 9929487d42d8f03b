"""Training plumbing shared by the scripts. It knows nothing about vision."""
