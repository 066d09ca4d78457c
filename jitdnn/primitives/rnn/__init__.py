"""Recurrent layers: one driver, and a few equations for each cell."""
