// Prints the JSON schemas of zod's common types, and then validates each line of its input: [type, JSON text].
import readline from "node:readline";
import * as z from "zod";

const tree = z.object({ value: z.int(), get child() { return tree.optional(); } });
const cat = z.object({ kind: z.literal("cat").default("cat"), lives: z.int().min(0).max(9).optional() });
const dog = z.object({ kind: z.literal("dog"), good: z.boolean().optional() });
const types = {
  optional: z.string().optional(),
  nullable: z.string().nullable(),
  default: z.number().default(1),
  union: z.union([z.string().min(2), z.int(), z.array(z.boolean())]),
  "tagged union": z.discriminatedUnion("kind", [cat, dog]),
  intersection: z.intersection(z.object({ a: z.string() }), z.object({ b: z.number() })),
  "strict object": z.strictObject({ a: z.null(), b: z.never().optional() }),
  record: z.record(z.string(), z.number()),
  "record of an enum": z.record(z.enum(["a", "b"]), z.boolean()),
  "partial record": z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  "record of a pattern": z.record(z.string().regex(/^[a-z]+$/).max(5), z.string()),
  "record of uuids": z.record(z.uuid(), z.int()),
  tuple: z.tuple([z.string(), z.int()]),
  "tuple with a rest": z.tuple([z.string()], z.boolean()),
  array: z.array(z.string()).min(1).max(3),
  set: z.array(z.enum(["a", "b", "c"])).refine((items) => new Set(items).size === items.length).meta({ uniqueItems: true }),
  recursive: tree,
  json: z.json(),
  any: z.any(),
  enum: z.enum(["1", "3.10", "null", "true"]),
  literal: z.literal([1, "1.0", true, null]),
  template: z.templateLiteral(["v", z.int(), ".", z.enum(["a", "b"])]),
  number: z.number(),
  "bounded number": z.number().gt(0).lt(1),
  "bounded integer": z.int32().negative(),
  float32: z.float32(),
  float64: z.float64(),
  cents: z.number().multipleOf(0.01),
  multiple: z.int().multipleOf(5),
  "bounded string": z.string().min(2).max(5),
  affixes: z.string().startsWith("a").includes("@").endsWith("]"),
  password: z.string().regex(/^(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,20}$/),
  lowercase: z.string().lowercase(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  "datetime with an offset": z.iso.datetime({ offset: true, precision: 3 }),
  "local datetime": z.iso.datetime({ local: true }),
  duration: z.iso.duration(),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  uuidv4: z.uuidv4(),
  hostname: z.hostname(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  cidr: z.cidrv4(),
  base64: z.base64(),
  ulid: z.ulid(),
  e164: z.e164(),
};

const models = Object.fromEntries(Object.entries(types).map(([name, x]) => [name, z.object({ x, n: z.boolean() })]));
const variants = [{ io: "output" }, { io: "input", target: "draft-7" }];
const schemas = Object.entries(models).map(([name, model]) => [name, variants.map((each) => z.toJSONSchema(model, each))]);
console.log(JSON.stringify(Object.fromEntries(schemas)));
for await (const line of readline.createInterface({ input: process.stdin })) {
  const [name, text] = JSON.parse(line);
  console.log(JSON.stringify(models[name].safeParse(JSON.parse(text)).error?.message ?? null));
}
