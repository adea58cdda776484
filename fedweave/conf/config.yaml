defaults:
  - strategy: fedprior
  - dataset: digits
  - partition: dirichlet
  - model: lenet5  # for images; mlp for tables, and cnn1d for signals
  - pacing: sync
  - engine: local
  - _self_
  - experiment: null

task: null          # classes, labels or regression; null follows the targets
clients: 10
rounds: 20
seed: 0
participation: 1.0  # a fraction, or [low,high] drawn afresh each round
client_models: null # networks that the clients take in turn, as in [cnn4,resnet18]
validation: 0.1     # share of each client's training data held out
folds: null         # cross-validation by subject; `compare` runs every fold
fold: null          # the fold that this run tests on, from 0
fleet: null         # the simulated clients' speeds, links and absences: uniform, phones or a CSV file
deadline: null      # seconds that a client has for a request; null waits for ever in a simulation
quorum: 0.0         # share of a round's clients that must answer; at least one always
transfer: float32   # or float16; compressed; or the import path of your own codec
coarseness: 1.0     # of compression: more gives fewer bytes, and more rounding
secure: auto        # masks the uploads of devices, if the method allows; or true, false
init: null          # the folder of a finished run to start from
init_round: null    # best, the round of init that validation selected; or last
init_head: null     # grow, which keeps the classes that init has too; or afresh, if they differ

train:
  epochs: null        # 2, and then a small client takes min_steps
  min_steps: null     # the fewest steps in a round; 20, unless epochs or steps is set
  steps: null         # a fixed number of local steps, in place of epochs
  client_epochs: null # epochs that the clients take in turn, as in [1,2,5]
  client_steps: null  # likewise
  batch_size: 32
  optimizer: sgd      # or adam, adamw
  lr: 0.02            # lower by default under adam and adamw, and for a pretrained body; see docs/fine-tuning.md
  schedule: constant  # or cosine, step, exponential, over the rounds
  schedule_rounds: null  # the schedule's length; that of the run as it starts
  decay: null         # the factor of each step, or of each round under exponential
  momentum: 0.9       # Adam's β₁
  weight_decay: 0.0
  max_grad_norm: null  # 5 for resnet18, linear, mlp and cnn1d; 1 for squeezenet or a pretrained body
  drop_last: null     # skip an epoch's short last batch, unless it is the only one; on, except in experiments
  augment: false      # random crop and horizontal flip
  precision: float32  # or bf16; or tf32, on a GPU
  compile: false      # torch.compile, which each worker pays for once
  native: null        # C kernels for the four built-in networks on a CPU; on if they can be built
  winograd: true      # Winograd's method in the C kernels, for 3×3 convolutions

selector:
  name: null  # the import path of your own choice of each round's clients
  args: {}

eval:
  every: 1
  patience: null         # stop after so many evaluations without a better validation accuracy
  ties: loss             # selects among rounds of equal validation accuracy; or first
  per_class: null        # count each class, for balanced accuracy and F1; on, except on devices
  after_training: false  # also score each network as its latest local training left it
  sign_stability: false  # the share of filters whose signs differ from those at the end

privacy:
  epsilon: null           # set this budget for differential privacy; the noise is worked out
  unit: null              # what is hidden: record under epsilon, and otherwise client
  noise_multiplier: null  # in place of epsilon
  clip: 1.0               # the largest norm of a record's gradient, or of a client's update
  delta: 1.0e-5

faults:
  dropout: 0.0     # chance that a client's reply to a round is lost
  corrupt: 0.0     # share of the clients that attack
  kind: sign_flip  # or noise, nans, label_flip, backdoor, control; or the import path of your own
  scale: null      # of an attacker's update; 5 for sign_flip and noise, and otherwise 1
  poisoned: null   # share of an attacker's examples; all for label_flip, and otherwise half
  target: null     # the backdoor's class, by name or number; the first
  trigger: checker          # or white; or rows of brightness, as in [[1,0],[0,1]]
  trigger_size: 0.2         # as a share of the image's shorter side
  trigger_at: [0.85, 0.85]  # down and across, from 0 to 1
  args: {}                  # of your own attack

device: auto
threads: 1  # per client; the last bits of a result depend on it

cuda:
  graphs: null   # replay each step as one CUDA graph; on for the built-in image networks and strategies
  streams: null  # clients that a worker trains at the same time

wandb:
  mode: disabled
  project: fedweave
  entity: null
  group: null
  name: null

out: null  # runs/<time>-<strategy>
