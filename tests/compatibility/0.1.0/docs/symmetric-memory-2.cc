comm.put_signal(inbox.slice(0, n), message, &flags[0], step, SignalOp::set, next);
comm.wait_signal(&flags[0], Compare::ge, step, previous);
