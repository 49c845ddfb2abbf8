from itertools import product

import numpy as np
from scipy import sparse

import bench


class Follows(bench.Model):
    """Counts which topics follow those of the last two turns."""

    name = "follows"
    deterministic = True

    def train(self, data):
        pairs = [pair for example in data.train.examples for pair in product(example.query.current, example.labels)]
        size = len(data.topics)
        self.counts = sparse.csr_array((np.ones(len(pairs)), np.transpose(pairs)), shape=(size, size))
        self.prior = data.label_counts / data.label_counts.sum()

    def predict(self, queries):
        return np.stack([self.counts[list(query.current)].sum(axis=0) + self.prior for query in queries])
