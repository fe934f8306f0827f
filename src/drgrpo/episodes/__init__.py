"""Problems in, scored episodes out."""
