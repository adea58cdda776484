fedweave compare --config-dir conf 'strategies=[fedavg,fedapa,fedavg@top_k,nested]' fedavg@top_k.transfer=methods.TopK \
  'names={fedavg@top_k:Top-k}' fleet=phones 'columns=[bytes_up]' 'plots=[accuracy:simulated_seconds]' width=column "$@"
