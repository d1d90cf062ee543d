"""Makes one collective call in the form that its step asks for."""

from datetime import timedelta

import torch
import torch.distributed as dist

# The operators themselves, because their Python wrappers import dynamo, which takes each rank seconds.
functional = torch.ops._c10d_functional


class Call:
    """`start` returns what torch does: None, a Work, a future, a coalescing manager, or a list of tensors."""

    def __init__(self, step, group, tensors, async_op):
        self.step, self.group, self.tensors, self.async_op = step, group, tensors, async_op
        self.form, self.view, self.shapes = step["form"], step.get("view"), step.get("shapes")
        self.size, self.rank, self.name = group.size(), group.rank(), group.group_name
        self.op = getattr(dist.ReduceOp, step.get("op", "SUM"))
        self.op_name = step.get("op", "SUM").lower()
        self.root = dist.get_global_rank(group, step.get("root", 0))
        self.keywords = {"group": group, "async_op": async_op}

    def start(self):
        return getattr(self, self.step["collective"])()

    def all_reduce(self):
        tensors = self._inputs(self.shapes)
        if "timeout" in self.step:
            options = dist.AllreduceOptions()
            options.timeout, options.asyncOp = timedelta(seconds=self.step["timeout"]), self.async_op
            return self.group.allreduce(tensors, options)
        match self.form:
            case "tensor":
                return dist.all_reduce(tensors[0], self.op, **self.keywords)
            case "coalesced":
                return dist.all_reduce_coalesced(tensors, self.op, **self.keywords)
            case "manager":
                return self._coalesce(dist.all_reduce, [(tensor, self.op) for tensor in tensors])
            case "functional":
                return [functional.all_reduce(tensors[0], self.op_name, self.name)]
        return functional.all_reduce_coalesced(tensors, self.op_name, self.name)

    def reduce(self):
        return dist.reduce(self._inputs(self.shapes)[0], self.root, self.op, **self.keywords)

    def broadcast(self):
        (tensor,) = self._inputs(self.shapes)
        if self.form == "functional":
            return [functional.broadcast(tensor, self.step["root"], self.name)]
        return dist.broadcast(self._typed(tensor), self.root, **self.keywords)

    def all_gather(self):
        aliased = self.view == "aliased"
        inputs = [] if aliased else self._inputs(self.shapes)
        match self.form:
            case "tensor":
                (whole,) = self._outputs(self._whole_shapes())
                part = whole.chunk(self.size)[self.rank] if aliased else inputs[0]
                return dist.all_gather_into_tensor(self._typed(whole), self._typed(part), **self.keywords)
            case "list":
                parts = [self._typed(each) for each in self._outputs(self.shapes * self.size)]
                return dist.all_gather(
                    parts, parts[self.rank] if aliased else self._typed(inputs[0]), **self.keywords
                )
            case "coalesced":
                lists = [self._outputs(self.shapes) for _ in range(self.size)]
                return dist.all_gather_coalesced(lists, inputs, **self.keywords)
            case "manager":
                pairs = zip(self._outputs(self._whole_shapes()), inputs, strict=True)
                return self._coalesce(dist.all_gather_into_tensor, pairs)
            case "functional":
                return [functional.all_gather_into_tensor(inputs[0], self.size, self.name)]
        return functional.all_gather_into_tensor_coalesced(inputs, self.size, self.name)

    def reduce_scatter(self):
        aliased = self.view == "aliased"
        inputs = self._inputs(self.shapes * self.size if self.form == "list" else self._whole_shapes())
        match self.form:
            case "tensor":
                part = inputs[0].chunk(self.size)[self.rank] if aliased else self._outputs(self.shapes)[0]
                return dist.reduce_scatter_tensor(part, inputs[0], self.op, **self.keywords)
            case "list":
                # Gloo reduces in this form's output, which must therefore be dense.
                part = inputs[self.rank] if aliased else self.tensors.output(self.shapes[0])
                return dist.reduce_scatter(part, inputs, self.op, **self.keywords)
            case "manager":
                pairs = zip(self._outputs(self.shapes), inputs, strict=True)
                return self._coalesce(dist.reduce_scatter_tensor, [(*pair, self.op) for pair in pairs])
            case "functional":
                return [functional.reduce_scatter_tensor(inputs[0], self.op_name, self.size, self.name)]
        return functional.reduce_scatter_tensor_coalesced(inputs, self.op_name, self.size, self.name)

    def gather(self):
        parts = self._outputs(self.shapes * self.size) if self.rank == self.step["root"] else None
        return dist.gather(self._inputs(self.shapes)[0], parts, self.root, **self.keywords)

    def scatter(self):
        parts = self._inputs(self.shapes * self.size) if self.rank == self.step["root"] else None
        return dist.scatter(self._outputs(self.shapes)[0], parts, self.root, **self.keywords)

    def all_to_all_single(self):
        shapes = self._whole_shapes()
        return dist.all_to_all_single(self._outputs(shapes)[0], self._inputs(shapes)[0], **self.keywords)

    def barrier(self):
        return dist.barrier(**self.keywords)

    def _inputs(self, shapes):
        return [self.tensors.input(shape, self.view) for shape in shapes]

    def _outputs(self, shapes):
        return [self.tensors.output(shape, self.view) for shape in shapes]

    def _whole_shapes(self):
        return [[shape[0] * self.size, *shape[1:]] for shape in self.shapes]

    def _typed(self, tensor):
        return tensor.view(torch.uint8) if dist.get_rank() in self.step.get("as_bytes", ()) else tensor

    def _coalesce(self, function, argument_lists):
        with dist._coalescing_manager(self.group, async_ops=self.async_op) as manager:
            for arguments in argument_lists:
                function(*arguments, group=self.group)
        return manager if self.async_op else None
