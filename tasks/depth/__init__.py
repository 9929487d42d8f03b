"""Depth from posed video, after AFNet."""
