version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENT_MESSAGE, COMMENT_RPC, COMMENT_SERVICE]
  ignore_only:  # PullBatches gives the messages of StreamBatches
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/tokenreel/v1/data.proto]
    RPC_RESPONSE_STANDARD_NAME: [protos/tokenreel/v1/data.proto]
