"""The evidence of a run: records, W&B, the audit and the HTML page. Imports no torch."""
