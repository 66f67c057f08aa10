"""The forms in which a covariance is carried and stored. No other package branches on the form."""
