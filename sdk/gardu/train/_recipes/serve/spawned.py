"""Stands as the main module of the engine's own processes, which run it before their imports."""

from gardu.train._recipes.needs import hide_packages

hide_packages()
