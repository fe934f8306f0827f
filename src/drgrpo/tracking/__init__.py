"""W&B. Nothing else imports it."""
