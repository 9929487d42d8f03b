"""Articulated 3D animals from masked frames, after MagicPony and 3D-Fauna."""
