"""headline.csv, the plots and the page."""
