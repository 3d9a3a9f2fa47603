"""Builds programs before anybody asks for them."""
