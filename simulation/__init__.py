"""Virtual registries, sweeps over epsilon, generated reports and the trade-off report."""
