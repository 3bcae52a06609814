"""How long a model may coast: the certificate, its plot, and the clock that it loads into."""
