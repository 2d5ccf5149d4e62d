"""One package for each assay. They never import each other."""
