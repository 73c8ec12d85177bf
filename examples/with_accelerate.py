"""Stock Accelerate:  zeroband run examples/with_accelerate.py"""

import itertools

import bytelm
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

arguments = bytelm.parser(__doc__).parse_args()
training, validation = bytelm.read_windows(arguments.data)
accelerator = Accelerator(cpu=not torch.cuda.is_available())

set_seed(arguments.seed)
model = bytelm.Transformer()
optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
loader = DataLoader(training, arguments.batch, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in itertools.islice(
    itertools.chain.from_iterable(itertools.repeat(loader)), arguments.steps
):
    accelerator.backward(model(batch.long()))
    optimizer.step()
    optimizer.zero_grad()
bytelm.validate(accelerator.unwrap_model(model), validation, accelerator.device)
accelerator.end_training()
