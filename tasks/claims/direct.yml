# The control `direct`: the model under test says of each of the set's claims whether it sees that.
include: seeing.yml
metadata:
  version: 2
