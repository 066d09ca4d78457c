"""Formulas with sums and maxima along axes: softmax, the normalizations and the losses."""
