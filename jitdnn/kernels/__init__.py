"""Views in, steps out: the loop nests, and the planners that choose their tiles and tasks."""
