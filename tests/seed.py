"""A script as people write it: no **kwargs, no get_config, and a trial call at the top level."""

import tensorflow as tf
from tensorflow.keras.layers import Dense, Layer


class SelfAttention(Layer):
    def __init__(self, num_heads, d_model):
        super().__init__()
        self.num_heads = num_heads
        self.d_model = d_model
        self.depth = d_model // num_heads
        self.wq = Dense(d_model)
        self.wk = Dense(d_model)
        self.wv = Dense(d_model)
        self.dense = Dense(d_model)

    def split_heads(self, x, batch_size):
        x = tf.reshape(x, (batch_size, -1, self.num_heads, self.depth))
        return tf.transpose(x, perm=[0, 2, 1, 3])

    def call(self, x):
        batch_size = tf.shape(x)[0]
        q, k, v = (self.split_heads(one(x), batch_size) for one in (self.wq, self.wk, self.wv))
        scores = tf.matmul(q, k, transpose_b=True) / tf.math.sqrt(tf.cast(self.depth, tf.float32))
        attention_weights = tf.nn.softmax(scores, axis=-1)
        context = tf.transpose(tf.matmul(attention_weights, v), perm=[0, 2, 1, 3])
        output = self.dense(tf.reshape(context, (batch_size, -1, self.d_model)))
        return output, attention_weights


self_attention = SelfAttention(8, 512)
output, attention_weights = self_attention(tf.random.uniform((2, 10, 512)))
print(output.shape, attention_weights.shape)
