"""Results, comparisons, tables, figures and the TensorBoard dashboard."""
