"""The one definition of each operation: its shapes, types, layouts, plan and gradient."""
