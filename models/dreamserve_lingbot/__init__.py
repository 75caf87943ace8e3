"""Robbyant's LingBot-VA, as a model family. Start with model.py."""
