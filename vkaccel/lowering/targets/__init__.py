"""Tile choices, by device class."""
