"""Hooks into other libraries. Each package is the only place that knows its library's hooks."""
