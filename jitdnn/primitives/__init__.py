"""Each kind of primitive: its descriptors, its planner and the steps that it emits."""
