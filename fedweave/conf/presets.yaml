# The comparisons of docs/results.md, as words for `fedweave compare`. One may extend another.

# Many clients with few images: each has about 32 digits to train on.
demo: >
  strategies=[local,fedavg,fedapa,fedprior] seeds=[0,1,2]
  clients=40 partition.alpha=0.5 participation=0.5 rounds=30 train.batch_size=8 eval.every=3
  eval.ties=first

# The default strategy against training alone. All that is set describes the data.
defaults_digits: strategies=[local,fedprior] baseline=local seeds=[0,1,2]
defaults_label_skew: >
  preset=defaults_digits seeds=[0,1] dataset=cifar10 dataset.train_limit=5000 dataset.test_limit=2000
defaults_groups: preset=defaults_label_skew partition.groups=4
defaults_graded: preset=defaults_label_skew partition.shift=graded

# Natural federations, each of which needs dataset.path. All that is set describes the data.
heart: >
  strategies=[local,fedavg,fedprior,centralized] baseline=local seeds=[0,1,2,3,4]
  dataset=table dataset.label_column=disease dataset.client_column=hospital
schools: preset=heart seeds=[0] dataset.label_column=score dataset.client_column=site
har: strategies=[local,fedavg,fedprior,centralized] baseline=local seeds=[0] dataset=npz

# The same data under published protocols. FedAdam's rates are halved, as the experiment explains.
flamby_heart: >
  strategies=[fedavg,fedadam] seeds=[42,43,44,45,46] experiment=flamby_heart round=last
  fedadam.train.lr=0.005 fedadam.lr=0.005 fedadam.beta_2=0.999 fedadam.tau=1e-8
  fedadam.bias_correction=false
# Fewer rounds than GPFL needs at this rate.
gpfl_har: >
  strategies=[fedavg,gpfl] seeds=[0] experiment=gpfl_har gpfl.mu=1 round=last best_test_round=true
  rounds=120

# FedAvg, FedAPA and this project's methods on all of CIFAR-10, with ResNet18 and SqueezeNet.
full_size: >
  experiment=full_size_resnet18,full_size_squeezenet seeds=[0] baseline=local
  strategies=[local,fedavg,fedapa,fedprior,fedapa_prior]
  local.patience=null round=last

# One short run of each personalized strategy, with its authors' settings. Its validation accuracy
# chooses the rivals of the tables, which have other seeds. The batches are small so that a client
# takes about as many steps as in a full run: with few steps, nothing beats training alone.
rivals_label_skew: >
  experiment=fedapa_paper train.augment=true seeds=[10] baseline=local
  dataset.train_limit=10000 dataset.test_limit=200 validation=0.2 rounds=30 eval.every=30
  train.batch_size=16
  strategies=[local,fedavg_ft,fedapa,fedapa_plus,fedrod,knn_per,fedbabu,dbe,gpfl,fedcp,pfedfda,fedala,fedpac,fedper,fedphp,ditto,pfedgraph,fedamp,ifca,cfl,fedproto,fedgh,fedrep,pfedla,pfedhn,apple,per_fedavg,pfedme]
  fedavg_ft.finetune_epochs=5 dbe.kappa=25 dbe.batch_weight=1 fedpac.head_lr=0.1 ditto.lam=1
  fedphp.lam=0.05 fedphp.ramp_turns=24 fedproto.own_classes=true fedproto.lam=0.1
  fedrep.head_epochs=10 apple.mu=0.2 apple.fade_rounds=3 cfl.warm_up=10 knn_per.neighbours=7
  round=last local.ignores_participation=false local.patience=null

rivals_groups: >
  preset=rivals_label_skew train.augment=false partition.alpha=0.5 partition.groups=4 rounds=20
  ifca.clusters=4 cfl.warm_up=5 fedphp.ramp_turns=16 apple.fade_rounds=2

label_skew: >
  strategies=[local,fedavg_ft,fedapa,fedphp,pfedfda,fedprior,fedapa_prior] baseline=fedapa_prior
  seeds=[0,1,2] experiment=fedapa_paper train.augment=true validation=0.1 eval.every=10
  fedavg_ft.finetune_epochs=5 fedphp.lam=0.05 fedphp.ramp_turns=40
  round=last local.ignores_participation=false local.patience=null

many_classes: preset=label_skew dataset=cifar100

# A client has about 225 images, and trains in about ten rounds. Alone, it needs more epochs.
small_clients: >
  preset=label_skew clients=200 participation=0.1 partition.alpha=0.3 rounds=100 eval.every=25
  train.batch_size=16 train.drop_last=false fedphp.ramp_turns=10 local.train.epochs=10

both_shifts: >
  preset=label_skew strategies=[local,fedavg_ft,fedapa,fedapa_plus,fedphp,fedpac,fedprior,fedapa_prior]
  dataset.train_limit=20000 partition.alpha=0.5 partition.groups=4 rounds=40 train.augment=false
  fedphp.ramp_turns=32 fedpac.head_lr=0.1

# Client k sees its images turned by 18k degrees. There are no groups, but neighbours are alike.
graded_rotation: >
  preset=both_shifts strategies=[local,fedprior,fedapa_prior] partition.groups=1 partition.shift=graded
  local.train.lr=0.03

# The rivals get trials, at a seed that no table uses. Our two had their trials in their design.
small_clients_tuned: >
  preset=small_clients tune_seeds=[10] tune.train.lr=0.01,0.02 tune.train.weight_decay=0,0.003
  fedprior.train.lr=0.01 fedprior.train.weight_decay=0
  fedapa_prior.train.lr=0.01 fedapa_prior.train.weight_decay=0

both_shifts_tuned: >
  preset=both_shifts tune_seeds=[10] tune.train.lr=0.01,0.03 tune.train.weight_decay=0,0.003
  fedphp.train.lr=0.01,0.03,0.06 fedprior.train.lr=0.01 fedprior.train.weight_decay=0
  fedapa_prior.train.lr=0.01 fedapa_prior.train.weight_decay=0

# Each variant lacks one part. So large a smoothing makes the prior uniform.
prior_ablations: >
  preset=label_skew seeds=[0]
  strategies=[fedapa_prior,fedapa_prior@no_prior,fedapa_prior@no_momentum,fedapa_prior@no_average]
  fedapa_prior@no_prior.smoothing=1e9
  fedapa_prior@no_momentum.momentum=0
  fedapa_prior@no_average.average=0

prior_ablations_groups: >
  preset=both_shifts seeds=[0]
  strategies=[fedapa_prior,fedapa_prior@no_prior,fedapa_prior@no_momentum,fedapa_prior@no_average,fedapa_prior@no_weights,fedapa_prior@no_blend,fedapa_prior@no_dropout]
  fedapa_prior@no_prior.smoothing=1e9
  fedapa_prior@no_momentum.momentum=0
  fedapa_prior@no_average.average=0
  fedapa_prior@no_weights.lr=0
  fedapa_prior@no_blend.blend=0
  fedapa_prior@no_dropout.dropout=0

prior_squeezenet: >
  preset=label_skew strategies=[local,fedapa,fedapa_prior] seeds=[0]
  model=squeezenet dataset.train_limit=20000

prior_resnet18: >
  preset=label_skew strategies=[local,fedapa,fedapa_prior] seeds=[0]
  model=resnet18 dataset.train_limit=5000 rounds=30

dirichlet: >
  strategies=[fedavg,fedavg_ft,local,fedper,fedapa,fedapa_plus] baseline=fedapa_plus seeds=[0,1,2]
  experiment=fedapa_paper
  eval.every=5 eval.after_training=true fedapa.predicts_with=mix
  round=last local.ignores_participation=false local.patience=null

pathological: preset=dirichlet partition=pathological
fashion_mnist: preset=dirichlet dataset=fashion_mnist seeds=[0]
cifar100: preset=dirichlet dataset=cifar100 seeds=[0]

# As much as half an hour on one core allows.
squeezenet: preset=dirichlet model=squeezenet seeds=[0]
resnet18: preset=dirichlet model=resnet18 seeds=[0] dataset.train_limit=10000

every_strategy: >
  preset=dirichlet seeds=[0]
  strategies=[fedavg,fedprox,scaffold,moon,fedavgm,fedadam,fedyogi,fedmedian,fedtrimmedavg,multikrum,local,fedavg_ft,fedper,fedrep,fedbn,ditto,fedamp,fedphp,apple,pfedla,pfedhn,fedproto,fedpac,fedgh,fedala,dbe,fedrod,gpfl,fedcp,fedbabu,knn_per,pfedfda,ifca,cfl,pfedgraph,pfedme,per_fedavg,fedapa,fedapa_plus,fedapa_prior,fedprior,closed_form,centralized]
  closed_form.shrinkage=0.1 closed_form.temperature=1 closed_form.min_examples=1 closed_form.examples_per_feature=0

groups: >
  preset=dirichlet strategies=[fedper,fedapa,fedapa_plus]
  dataset.train_limit=10000 rounds=40 eval.every=10 partition=iid partition.groups=4

unequal_groups: preset=groups partition.groups=[8,6,4,2]
other_shifts: preset=groups partition.shift=turn,colour

weight_decay: >
  preset=dirichlet strategies=[local,fedapa,fedapa_plus]
  model=resnet18 train.weight_decay=0.0005
  dataset.train_limit=3000 dataset.test_limit=3000 clients=8 rounds=12 eval.every=12

ablations: >
  preset=dirichlet baseline=fedapa seeds=[0]
  strategies=[fedapa,fedapa@printed_sign,fedapa@shared_head,fedapa@no_clip,fedapa@no_self_weight,fedapa@no_normalizing]
  fedapa@printed_sign.sign=as_printed
  fedapa@shared_head.share_head=true
  fedapa@no_clip.clip=false
  fedapa@no_self_weight.self_weight=null
  fedapa@no_normalizing.normalize=false

self_weight: >
  preset=dirichlet strategies=[fedapa] baseline=fedapa seeds=[0] validation=0.1
  fedapa.predicts_with=trained fedapa.self_weight=0.1,0.3,0.5,1

pfllib: >
  strategies=[fedavg,fedper] seeds=[0] experiment=pfllib
  metric=selected_accuracy best_test_round=true round=last eval.ties=first

pfllib_leaders: >
  preset=pfllib strategies=[gpfl,dbe,fedapa_prior] baseline=fedapa_prior
  dbe.kappa=25 dbe.batch_weight=1

# The tables of docs/compression.md. Only the last round is scored.
compression: >
  strategies=[fedprior] transfer=float32,compressed seeds=[0,1,2] round=last
  dataset=cifar10 partition.alpha=0.5 clients=20 rounds=40 eval.every=100
  train.epochs=1 train.batch_size=32 train.schedule=cosine
compression_squeezenet: >
  preset=compression seeds=[0] model=squeezenet dataset.train_limit=20000 clients=10 train.augment=true
compression_resnet18: >
  preset=compression seeds=[0] model=resnet18 dataset.train_limit=10000 clients=10 rounds=20
  train.batch_size=64

# The table of docs/pacing.md. The rates had the best validation accuracy at seed 10.
pacing: >
  strategies=[fedavg,fedavg@over_selected,fedavg@buffered] baseline=fedavg target=baseline
  seeds=[0,1,2] dataset=cifar10 partition.alpha=0.5 fleet=phones clients=100 participation=0.3
  rounds=30 eval.every=2 train.lr=0.04
  fedavg@over_selected.pacing.over_select=1.3 fedavg@over_selected.rounds=40
  fedavg@buffered.pacing=buffered fedavg@buffered.rounds=200 fedavg@buffered.eval.every=10
  fedavg@buffered.train.lr=0.02

niid_bench: strategies=[fedavg] seeds=[0] experiment=niid_bench round=last

# The table of docs/faults.md.
attacks: >
  strategies=[fedavg,fedmedian,fedtrimmedavg,multikrum,fedavg@noise,fedavg@more_noise,fedprior]
  fedavg@noise.privacy.noise_multiplier=0.1 fedavg@more_noise.privacy.noise_multiplier=0.3
  faults.corrupt=0.2 faults.kind=control,label_flip,sign_flip,backdoor columns=[attack_success]
  dataset=cifar10 dataset.train_limit=20000 dataset.test_limit=4000 partition.alpha=0.5 clients=20
  rounds=30 eval.every=10 train.epochs=1 seeds=[0,1] round=last
