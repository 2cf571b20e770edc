"""Usage: flower_server.py ADDRESS CLIENTS ROUNDS. Flower's own server, with its FedAvg."""

import sys

from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

address, clients, rounds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
strategy = FedAvg(
    fraction_evaluate=0.0,
    min_fit_clients=clients,
    min_available_clients=clients,
    initial_parameters=ndarrays_to_parameters([]),  # all begin from one seed, which spares a download
)
# A client receives an average only with the next round.
start_server(server_address=address, config=ServerConfig(num_rounds=rounds + 1), strategy=strategy)
