"""Asks a finished run, or any model, about problems outside the workflow. It changes no stage."""
