"""From islands to galaxies: the models of association, host and class."""
