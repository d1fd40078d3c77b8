"""One exporter per target: (Model, options) -> Plan. An exporter does no I/O of its own."""
