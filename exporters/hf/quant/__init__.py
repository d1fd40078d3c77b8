"""`export hf --quant`: keeping a source's quantisation, undoing it, or rounding anew."""
