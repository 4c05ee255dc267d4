"""Where a loader's rows come from: a folder read in this process, or data servers."""
