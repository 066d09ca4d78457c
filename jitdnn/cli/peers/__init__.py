"""The libraries that jitdnn is measured against."""
