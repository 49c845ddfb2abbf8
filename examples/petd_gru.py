from bench.models.petd import PETD
from bench.models.petd.topics import PETDSelector
from bench.nn.recurrent import Recurrent


class GruPathEncoder(Recurrent):
    def forward(self, inputs, mask):
        states, _ = super().forward(inputs, mask)
        return states  # [batch, length, width], like the Transformer that it replaces.


class GruSelector(PETDSelector):
    def build(self, data):
        network = super().build(data)
        network.path_encoder = GruPathEncoder(self.settings.width, self.settings.width)
        return network


class PetdGru(PETD):
    """PETD with a GRU instead of a Transformer as its first path encoder."""

    name = "petd-gru"
    title = "PETD-GRU"
    Selector = GruSelector
