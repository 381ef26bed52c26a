"""One rank of a job that trains a stock model and its converted copy side by side."""

import copy
import warnings

import torch
from torch import distributed, nn

import dnnbackend as dnn
from dnnbackend.torch import convert


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)
        )
        self.lstm, self.loss = nn.LSTM(4, 5), nn.CTCLoss()

    def forward(self, x, labels):
        scores = self.lstm(self.features(x).permute(2, 0, 1))[0].log_softmax(2)
        return self.loss(scores, labels, [len(scores)] * len(x), [labels.shape[1]] * len(x))


def train(model):
    parallel = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + distributed.get_rank())
    for _ in range(3):
        model.zero_grad()
        parallel(torch.randn(3, 2, 16, dtype=torch.float64), torch.randint(1, 5, (3, 2))).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return model.state_dict()


def main():
    warnings.simplefilter("error", dnn.TuningStoreWarning)
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    stock = Model().double()
    converted = convert(copy.deepcopy(stock))
    torch.testing.assert_close(train(converted), train(stock), rtol=1e-9, atol=1e-12)
    print(f"rank {distributed.get_rank()} matches the stock model", flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
