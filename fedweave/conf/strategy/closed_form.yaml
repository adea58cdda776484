name: closed_form
server: fedweave.strategies.closed_form.ClosedForm
client: fedweave.strategies.closed_form.ClosedFormClient
shrinkage: 0.1  # of the covariance, towards its mean variance
smoothing: 0.1  # added to each class's count in a prior
