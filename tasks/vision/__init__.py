"""What two or more tasks need: backbones, geometry and file reading."""
