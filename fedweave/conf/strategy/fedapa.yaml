name: fedapa
server: fedweave.strategies.fedapa.FedAPA
client: fedweave.strategies.fedapa.FedAPAClient
lr: 0.01                # η
self_weight: 0.5        # μ; null leaves a client's own weight as the step made it
predicts_with: trained  # or mix: the body that the client would be sent next
# For ablations
sign: corrected         # or as_printed
clip: true
normalize: true
share_head: false
