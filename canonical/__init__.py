"""The canonical model: what every reader produces and every exporter consumes."""
