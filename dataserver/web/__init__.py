"""The data server's web pages: plain HTML from templates, with no scripts and no outside assets."""
