"""A step on an accelerator. The weights and all that changes stay there: the batch goes up, and the loss comes down."""
