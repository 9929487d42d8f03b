"""Bare videos and photos, turned once into COLMAP projects in the cache.

clips.py      what footage there is at a path
frames.py     which frames of a video are kept
projects.py   the cached project of a clip, and what the log says of it
mapper.py     pycolmap's part, which runs as a program of its own
"""
