"""A world that looks each time up in a measured table."""

from dynamiccl.network.scenario import Scenario
from dynamiccl.network.sections import Replay
from dynamiccl.observe.wording import count_text
from dynamiccl.plans import STOCK
from dynamiccl.plans.candidates import Candidate
from dynamiccl.simulation.world import World


class ReplayWorld(World):
    def __init__(self, scenario: Scenario, replay: Replay) -> None:
        super().__init__(scenario)
        self.hosts = ("replay",) * replay.ranks
        self._tables = [replay.seconds[scenario.load(moment)] for moment in self.moments]
        self._rows = {STOCK: replay.stock} | {arm: arm for arm in self._tables[0] if arm != replay.stock}
        self._columns = {nbytes: column for column, nbytes in enumerate(replay.sizes)}
        counts = (replay.ranks, "rank"), (len(self._rows), "arm"), (len(replay.seconds), "load")
        self.description = "a replay of {}, with {} under {}".format(*(count_text(*each) for each in counts))

    def arms(self, nbytes: int, planned: int) -> dict[str, Candidate]:
        # As in a live NCCL job, there is no model: the tuner must try an arm to know it.
        return dict.fromkeys(self._rows, Candidate())

    def seconds(self, arm: str, nbytes: int, planned: int, state: int) -> float:
        return self._tables[state][self._rows[arm]][self._columns[nbytes]]
