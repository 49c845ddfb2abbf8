import bench


class FirstIsLabel(bench.Metric):
    name = "first-is-label"
    task = "topic"

    def score_turns(self, turns):
        return [float(turn.ranking[0] in turn.labels) for turn in turns]
