"""The experiments of Postels et al. 2019, each with the paper's method, ours, and sampling."""
