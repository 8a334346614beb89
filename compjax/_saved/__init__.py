"""Saved states: `restore`, and the formats of earlier releases."""
