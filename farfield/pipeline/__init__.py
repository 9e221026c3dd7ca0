"""From a study to stored results: survey the data, lay out the graph, and do the jobs that are missing."""
