"""The recipes' options, which need no torch. What they run is in `gardu.train._recipes`."""
